"""One encoder for classification, retrieval and captioning, after Uni-Perceiver."""
