"""The Helios settings that are never translated, grouped by the reason that the user is given."""

_GROUPS = {
    "Helios itself never acts on it": {
        "model_config": "siglip_model_name_or_path lora_paths upcast_vae bnb_quantization_config_path",
        "validation_config": "validation_images validation_stream_chunk_size",
        "training_config": """local_rank offload ema_zero3_port dmd_teacher_forcing dmd_teacher_forcing_ratio
            is_use_gt_coherence_dmd error_setting timestep_grid_size y_error_sample_from_all_grids
            is_chunk_independent_corrupt_model_input""",
    },
    "Helios picks its attention kernel regardless; here a role has attention_backend": {
        "training_config": "enable_xformers_memory_efficient_attention enable_npu_flash_attention",
    },
    "it steers Helios's encoding script, not its training; for raw clips use data=helios_footage": {
        "data_config": "instance_video_root stride resolution multi_res single_length",
    },
    "a clip that was encoded whole is used if it is one chunk long": {"data_config": "single_num_frame"},
    "the data order is always seeded, and its loader needs no tuning": {
        "data_config": "use_shuffle pin_memory persistent_workers prefetch_factor force_rebuild",
    },
    "the regime decides what kind of data it reads": {"data_config": "use_stage1_dataset use_stage3_dataset"},
    "weights are read from the full-precision files": {"model_config": "variant"},
    "the codec works on one chunk at a time, and tiles large frames by itself": {
        "model_config": "enable_slicing enable_tiling",
        "training_config": "vae_decode_type",
    },
    "sharding is chosen with strategy=": {
        "training_config": "ema_deepspeed_config_file dmd_generator_deepspeed_config dmd_critic_deepspeed_config",
    },
    "a run goes on with resume=<its directory>, which restores its place in the data too": {
        "model_config": "load_dcp load_dcp_path",
        "training_config": "resume_from_checkpoint",
    },
    "every checkpoint can be resumed, and holds fp32 weights": {
        "training_config": "save_checkpoints_custom upcast_before_saving",
    },
    "max_train_steps sets the length": {"training_config": "num_train_epochs"},
    "validation shows held-out captions at the size of training; use generate for other videos": {
        "validation_config": """validation_height validation_width validation_max_num_frames validation_prompts
            validation_latent_window_size num_validation_videos first_step_valid""",
        "training_config": "log_iters no_visualize",
    },
    "validation uses the moving average whenever there is one": {"training_config": "use_ema_validation"},
    "the cache is used wherever it is exact": {"validation_config": "use_kv_cache"},
    "every rank stores the errors of all ranks, at every step": {"training_config": "buffer_warmup_iter"},
    "only adapters have gradients, and they stay on the device": {"training_config": "dmd_is_offload_grad"},
    "logs are kept in the run directory": {"": "logging_dir"},
}

IGNORED = {
    f"{group}.{name}".removeprefix("."): reason
    for reason, groups in _GROUPS.items()
    for group, names in groups.items()
    for name in names.split()
}
