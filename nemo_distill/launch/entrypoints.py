"""Every function that ranks run, by name: the launcher cannot import them. The last word names the ranks' log files."""

import enum


class Entrypoint(enum.StrEnum):
    TRAIN = "nemo_distill.training.train:train"
    EVALUATE = "nemo_distill.training.validation:evaluate"
    FILL_CACHE = "nemo_distill.training.caching:fill_cache"
    GENERATE = "nemo_distill.training.generation:generate"
    MEASURE_IMPORTANCE = "nemo_distill.training.importance:measure_importance"
    SEARCH_SHAPE = "nemo_distill.training.shape_search:search_shape"
    CALIBRATE = "nemo_distill.training.calibration:calibrate"
    TRAIN_TWINS = "nemo_distill.verify.ranks:train_each"
    # These run in one CPU process.
    CHECK_WEIGHTS = "nemo_distill.hf.reader:check_weights"
    CONVERT = "nemo_distill.conversion.starting_points:convert"
    INITIALISE = "nemo_distill.conversion.starting_points:initialise"
    DERIVE = "nemo_distill.conversion.starting_points:derive"
    EXPORT = "nemo_distill.conversion.exporting:export_student"
    GPT_CONFIG_FIELDS = "nemo_distill.conversion.nemo_config:gpt_config_fields"
    DESCRIBE_RECIPE = "nemo_distill.conversion.nemo_config:describe_recipe"
    DESCRIBE_CHECKPOINT = "nemo_distill.conversion.nemo_config:describe_checkpoint"
    DESCRIBE_PRETRAINED = "nemo_distill.models.pretrained:describe"
    WRITE_TWINS = "nemo_distill.verify.inputs:write_inputs"
    COMPARE = "nemo_distill.verify.comparison:compare"
    COMPARE_DROPOUT = "nemo_distill.verify.comparison:compare_dropout"
