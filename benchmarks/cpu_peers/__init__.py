"""The networks that other CPU engines run for comparison, and those engines at their best."""

import sys

# Importing OpenVINO's converter would start its telemetry, and nothing here needs it.
sys.modules.setdefault("openvino.tools.ovc", None)
