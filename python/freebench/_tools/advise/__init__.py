"""`advise`: which modules can go to fewer bits, and the emulation of those formats."""
