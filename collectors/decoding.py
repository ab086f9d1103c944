"""What decoding JSON can raise."""

import msgspec

# msgspec lets the last two through, for invalid UTF-8 and for deep nesting.
UNDECODABLE = (msgspec.MsgspecError, UnicodeError, RecursionError)
