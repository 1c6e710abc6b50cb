mask_generator_kwargs:
  irregular_proba: 1
  irregular_kwargs: {min_times: 1, max_times: 5, max_len: 200, max_width: 100, max_angle: 4}
  box_proba: 0.3
  box_kwargs: {min_times: 1, max_times: 3, bbox_min_size: 30, bbox_max_size: 150, margin: 10}
