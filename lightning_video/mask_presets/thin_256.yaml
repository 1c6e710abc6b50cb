mask_generator_kwargs:
  irregular_proba: 1
  irregular_kwargs: {min_times: 4, max_times: 50, max_len: 40, max_width: 10, max_angle: 4}
