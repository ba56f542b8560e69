"""An Excel workbook's sheets as delimited text, so that they are read as their CSV would be."""

import collections
import csv
import io
from collections.abc import Iterator

import pandas as pd
import python_calamine

from liquidjax.errors import DataError
from liquidjax.market.io.files import File


def sheets_of(file: File) -> Iterator[File]:
    """Each visible sheet that has cells, named as a file in a folder is."""
    try:
        book = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(file.content))
        for sheet in book.sheets_metadata:
            if sheet.visible != python_calamine.SheetVisibleEnum.Visible:
                continue
            if rows := _rows(book.get_sheet_by_name(sheet.name, load_merged_cells=True)):
                csv.writer(text := io.StringIO()).writerows(rows)
                yield File(f"{file.name}/{sheet.name}", text.getvalue().encode("utf-8-sig"))
    except python_calamine.CalamineError as error:
        raise DataError(f"{file.name} is a damaged workbook ({error}). Save it again.") from error


def _rows(sheet: python_calamine.CalamineSheet) -> list[list[str]]:
    """A merged cell's value is in each cell that it covers, but for a lone title across a row."""
    cells = pd.DataFrame([map(_text, row) for row in sheet.to_python()], dtype=object)
    first_row, first_column = sheet.start or (0, 0)
    cells.index += first_row
    cells.columns += first_column
    ranges = sheet.merged_cell_ranges
    across = collections.Counter(top for (top, left), (_, right) in ranges if left < right)
    for (top, left), (bottom, right) in ranges:
        is_title = left < right and across[top] == 1
        if top in cells.index and left in cells.columns and not is_title:
            cells.loc[top:bottom, left:right] = cells.loc[top, left]
    return cells.to_numpy().tolist()


def _text(cell: object) -> str:
    """Every number is a float in a workbook, even a date such as 20240131."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
