"""The method of `taxoscope discover`: a head on pretrained features, set by clustering them."""
