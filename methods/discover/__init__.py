"""The method of `taxoscope discover`: a head on pretrained features, taught by a survey of them."""
