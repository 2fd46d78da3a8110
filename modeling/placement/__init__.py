"""Models on several devices or in several processes, through accelerate and Transformers' distributed engine."""
