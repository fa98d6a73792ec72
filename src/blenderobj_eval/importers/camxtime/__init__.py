"""Import the public CamXTime evaluation set."""
