"""What each kind of device can do, and what its code generator and its runtime agree on."""
