# What every regime that generates latent chunks has.
codec: ${codec}
text: ${text}
window:
  chunk: ${from_weights:window.chunk,3}
  long: ${from_weights:window.long,4}
  mid: ${from_weights:window.mid,2}
  short: ${from_weights:window.short,1}
accumulate: 1
