"""Adapters in PEFT's format, and their merge into safetensors files."""
