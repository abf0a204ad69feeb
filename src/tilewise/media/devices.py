"""The device for work that is long enough to pay for starting one."""

import tilewise as tw


def best_device() -> str:
    """The first GPU, unless it is emulated in software; or else the CPU."""
    return next((str(each) for each in tw.devices()[1:] if not each.is_software), "cpu")
