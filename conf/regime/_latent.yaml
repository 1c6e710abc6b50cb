# What the history, pyramid and dmd regimes share.
codec: ${codec}
text: ${text}
window:
  chunk: ${from_weights:window.chunk,3}
  long: ${from_weights:window.long,4}
  mid: ${from_weights:window.mid,2}
  short: ${from_weights:window.short,1}
dropout: {t2v: 0.15, i2v: 0.1, v2v: 0.2}
corruption: {probability: 0.7, short: 0.3, mid: 0.3, long: 0.3, per: frame, blur: null}
saturation: {probability: 0.2, low: 0.7, high: 1.3}
accumulate: 1
