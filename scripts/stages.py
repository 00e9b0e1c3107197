"""Time the stages of one Python call: ``stages.py INTERFACE INPUT ARGUMENTS_JSON OUTPUT.json``."""

import json
import logging
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from dca import api
from dca.io import read_counts


class StageHandler(logging.Handler):
    """A log handler that sums the durations in the records' ``stage`` attribute."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: Counter[str] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "stage"):
            self.seconds.update(dict([record.stage]))


def measure_stages(interface: str, input_path: str, options: dict[str, Any]) -> dict[str, float]:
    handler, logger = StageHandler(), logging.getLogger("dca")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    # The pipeline receives an AnnData, so its "read" stage excludes the file.
    start = time.perf_counter()
    adata = read_counts(input_path)
    handler.seconds["read"] += time.perf_counter() - start
    if interface == "scanpy":
        import scanpy.external

        scanpy.external.pp.dca(adata, **options)
    elif model_path := options.pop("model", None):
        api.load_model(model_path).predict(adata, **options)
    elif report_path := options.pop("report", None):
        api.report(api.dca(adata, mode="latent", return_model=True), adata, report_path)
    else:
        api.dca(adata, **options)
    return handler.seconds


if __name__ == "__main__":
    interface, input_path, options_json, output_path = sys.argv[1:]
    seconds = measure_stages(interface, input_path, json.loads(options_json))
    Path(output_path).write_text(json.dumps(seconds), "utf-8")
