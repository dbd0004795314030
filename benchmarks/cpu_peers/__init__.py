"""The networks that other CPU engines run for comparison, and those engines at their best."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# OpenVINO's converter and NNCF send telemetry if they can import these. Nothing here needs them.
sys.modules.setdefault("openvino.tools.ovc", None)
sys.modules.setdefault("openvino_telemetry", None)
