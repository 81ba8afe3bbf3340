"""Translates what earlier releases stored into today's keys, as a file is opened."""

from typing import Any


def upgraded_header(header: dict[str, Any]) -> dict[str, Any]:
    if isinstance(record := header.get("record"), dict):
        if "pictures" in record:
            record["images"] = record["pictures"]
        for subset in record.get("fit", {}).get("subsets") or ():
            if "outputs" in subset:
                subset["branches"] = subset["outputs"]
    return header
