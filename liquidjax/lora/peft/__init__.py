"""Adapters in PEFT's layout, and their merge into safetensors files."""
