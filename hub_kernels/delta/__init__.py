"""The gated delta rule with its convolution and output norm."""
