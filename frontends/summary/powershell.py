"""Restores a summary that went through PowerShell, which reads a program's UTF-8 by the console's code page."""

_MISREAD_BARS = {"│".encode().decode(page): page for page in ("cp437", "cp850", "cp866", "cp1252")}


def with_table_restored(text: str) -> str:
    for bar, page in _MISREAD_BARS.items():
        if bar in text:
            return text.encode(page, errors="ignore").decode(errors="ignore")
    return text
