mask_generator_kwargs:
  irregular_proba: 1
  irregular_kwargs: {min_times: 1, max_times: 5, max_len: 450, max_width: 250, max_angle: 4}
  box_proba: 0.3
  box_kwargs: {min_times: 1, max_times: 4, bbox_min_size: 30, bbox_max_size: 300, margin: 10}
