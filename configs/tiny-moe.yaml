# The quickstart with 8 experts in each layer. A token meets two, together as wide as its MLP.
extends: quickstart.yaml
model: {family: mixtral, experts: 8, top_k: 2, mlp_dim: 192}
