"""A word-level tokenizer for the tiny models, and Transformers' processors around it.

Transformers' Pixtral and Qwen3-VL processors need torchvision, which has no build for every torch. Without it,
the classes here put the PIL image processors in their place.
"""

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.utils import is_torchvision_available

SPECIAL = {0: "<pad>", 1: "<s>", 2: "<unk>", 3: "<end>", 10: "[IMG]", 12: "[IMG_BREAK]", 13: "[IMG_END]"}
SPECIAL |= {250: "<|vision_start|>", 251: "<|vision_end|>", 252: "<|image_pad|>", 253: "<|video_pad|>"}
IMAGE_MARKS = {"mistral3": "[IMG]", "mobius": "<|vision_start|><|image_pad|><|vision_end|>"}
TEMPLATE = (
    "{% for message in messages %}<s>{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
    "{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"
)


def tiny_tokenizer(padding_side="left", image_mark=""):
    """Token n is the word `wn`."""
    words = Tokenizer(models.WordLevel({SPECIAL.get(n, f"w{n}"): n for n in range(256)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(list(SPECIAL.values()))
    template = TEMPLATE.replace("IMAGE", image_mark)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", padding_side=padding_side, chat_template=template
    )


class ImagesOnlyQwenProcessor(transformers.Qwen3VLProcessor):
    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]


class PilPixtralProcessor(transformers.ProcessorMixin):
    image_token = "[IMG]"

    def __init__(self, image_processor, tokenizer, patch_size, spatial_merge_size, chat_template):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)
        self.side = patch_size * spatial_merge_size
        image_processor.patch_size = {"height": self.side, "width": self.side}

    def replace_image_token(self, image_inputs, image_idx, **kwargs):
        rows, columns = (int(size) // self.side for size in image_inputs["image_sizes"][image_idx])
        return "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]"

    def post_process_image_text_to_text(self, sequences, skip_special_tokens=True, **kwargs):
        return self.tokenizer.batch_decode(sequences, skip_special_tokens=skip_special_tokens)


def tiny_processor(name, padding_side="left"):
    tokenizer = tiny_tokenizer(padding_side, IMAGE_MARKS[name])
    template = {"chat_template": tokenizer.chat_template}
    if name == "mistral3":
        images = transformers.PixtralImageProcessorPil(size={"longest_edge": 64})
        kind = transformers.PixtralProcessor if is_torchvision_available() else PilPixtralProcessor
        return kind(images, tokenizer, patch_size=4, spatial_merge_size=2, **template)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    if is_torchvision_available():
        return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), **template)
    return ImagesOnlyQwenProcessor(images, tokenizer, **template)
