"""Video as sequences of codes, after CogVideo."""
