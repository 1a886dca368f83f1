"""Zip and tar archives in the input: unpacking them safely, and showing discovery folders in their place."""
