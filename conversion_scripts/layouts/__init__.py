"""One file per source layout. Each says how its config and tensor names become the published Transformers ones."""
