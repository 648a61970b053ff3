"""The Redis keys that Python accesses directly. `lua/common.lua` describes the full schema.

These strings are in users' data, so they must not change.
"""

BATCH_PREFIX = "kernelpost:batch:"
COUNTERS = "kernelpost:totals"
NOTIFICATION_CHANNEL_PREFIX = "kernelpost:news:"
TENSOR_PREFIX = "kernelpost:tensor:"
TUNING_PREFIX = "kernelpost:tuning:"
"""Followed by MODEL:KEY. A string of JSON with the tuning parameters."""
WAKEUP_STREAM_PREFIX = "kernelpost:bell:"
