"""One config file per preset. They are installed as `retrieval_jax.presets`."""
