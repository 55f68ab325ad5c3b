"""The block store on disk: nodes, blocks, manifests and samples. `minimr.blockstore` is its public face."""
