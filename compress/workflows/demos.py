"""The studies that need no download, by their data. Each is sized to finish in minutes on two cores."""

from typing import Any

DEMOS: dict[str, dict[str, Any]] = {
    "digits": {
        "model": "mobilenet-v1",
        "width": 0.5,
        "epochs": 12,
        "training": {"learning_rate": 0.01, "tuning_rate": 0.3, "features_rate": 1, "zoom": (1, 1)},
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
