"""`tilewise devices`."""

import tilewise as tw


def devices() -> None:
    """List the usable devices, by the names that --device takes."""
    found = tw.devices()
    width = max(len(str(device)) for device in found)
    for device in found:
        print(f"{device!s:{width}}  {device.model}")
