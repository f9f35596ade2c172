"""PyTorch: records operators on fake tensors, for Keras models, modules and programs."""

from floodmark.frontends.frameworks.backend import Backend

BACKEND = Backend(
    name="torch",
    title="PyTorch",
    extra="torch",
    versions=((2, 9), (2, 14)),
    process_mib={(2, 13): 503},
    runtimes={"torch_eager": "torch_eager.traced:TracedTorch"},
    own_model="torch.nn:Module",
    libraries=tuple(
        "torchvision timm transformers peft trl accelerate bitsandbytes diffusers sentence_transformers lightning "
        "pytorch_lightning".split()
    ),
    is_eager=True,
)
