"""The Target service: judges draft tokens with the model whose output the user gets."""
