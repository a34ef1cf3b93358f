"""The certificate: how far a trained agent is from optimal on a finite model."""
