"""The studies that need no download, by their data. Each is sized to finish in minutes on two cores."""

from typing import Any

DEMOS: dict[str, dict[str, Any]] = {
    "digits": {
        "model": "mobilenet-v1",
        "width": 0.25,
        "original_epochs": 12,
        "epochs": 8,
        "training": {"batch_size": 32, "tuning_rate": 0.5},
        "seconds": 8,
    },
    "synthetic": {
        "model": "tcpd-compressed",
        "methods": ["ghost-pe", "l1"],
        "original_epochs": 12,
        "epochs": 3,
        "seconds": 8,
    },
}
