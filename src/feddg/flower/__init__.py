"""The round loop's own messages, over Flower."""

import os

# Flower reads these when it is imported.
os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
