"""An Excel workbook's sheets as delimited text, so that they are read as their CSV would be."""

import csv
import io
from collections.abc import Iterator

import python_calamine

from liquidjax.errors import DataError
from liquidjax.market.io.files import File


def sheets_of(file: File) -> Iterator[File]:
    """Each visible sheet that has cells, named as a file in a folder is."""
    try:
        book = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(file.content))
        for sheet in book.sheets_metadata:
            is_visible = sheet.visible == python_calamine.SheetVisibleEnum.Visible
            if is_visible and (rows := book.get_sheet_by_name(sheet.name).to_python()):
                csv.writer(text := io.StringIO()).writerows(map(_text, row) for row in rows)
                yield File(f"{file.name}/{sheet.name}", text.getvalue().encode())
    except python_calamine.CalamineError as error:
        raise DataError(f"{file.name} is a damaged workbook ({error}). Save it again.") from error


def _text(cell: object) -> str:
    """Every number is a float in a workbook, even a date such as 20240131."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
