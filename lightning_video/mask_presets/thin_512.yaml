mask_generator_kwargs:
  irregular_proba: 1
  irregular_kwargs: {min_times: 4, max_times: 70, max_len: 100, max_width: 20, max_angle: 4}
