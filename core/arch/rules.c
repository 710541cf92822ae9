#include "core/arch/rules.h"

#include "core/base/util.h"

// clang-format off
#define HAS(...) {TD_HAS, .pattern = __VA_ARGS__}
#define SHAPED(...) {TD_SHAPED, .pattern = __VA_ARGS__}
#define NO(...) {TD_NO, .pattern = __VA_ARGS__}
#define MOSTLY(...) {TD_MOSTLY, .pattern = __VA_ARGS__}
#define ALSO(...) {TD_ALSO, .pattern = __VA_ARGS__}

#define UNET_ATTENTION \
    "{{input,output}_blocks.#.#,middle_block.#,{{down,up}_blocks.#,mid_block}.attentions.#}"
#define UNET_BLOCK UNET_ATTENTION ".transformer_blocks.#"
#define UNET_CONTEXT UNET_BLOCK ".attn2{,.processor}.to_{k,v}"
#define UNET_LABELS "{label_emb.#.#,add_embedding.linear_#}"
#define UNET_WIDTHS {320, 640, 1280}
#define JOINT_ATTENTION "transformer_blocks.#.attn.{to_{q,k,v},add_{q,k,v}_proj}"
#define DOUBLE_ATTENTION "double_blocks.#.{img,txt}_attn.{qkv,proj}"
#define DOUBLE_MLP "double_blocks.#.{img,txt}_mlp.#"
#define SINGLE_BLOCKS "single{,_transformer}_blocks.#.*"
#define WAN_WIDTHS {1536, 3072, 5120}
#define VAE "{,vae.,first_stage_model.}"
#define CLIP_TOKENS {49408}

const td_rule td_rules[] = {
    /* Adapters copy their base's block names, and FaceID ones carry a LoRA. */
    {TD_WHOLE_KIND, "ip-adapter", {HAS("ip_adapter.{,{double,single}_blocks.}#.{,processor.}to_{k,v}_ip.*"), ALSO("image_proj.*")}},
    {TD_WHOLE_KIND, "ip-adapter", {HAS("double_blocks.#.processor.ip_adapter.*")}},
    {TD_CONTROLNET, NULL, {HAS("{controlnet_{cond_embedding,down_blocks,blocks,x_embedder},"
                               "input_hint_block,zero_convs,control_layers.#.after_proj}.*")}},

    /* UNets share their names. The width of the text that they attend to tells them apart. */
    {TD_LOOKALIKE, "a video UNet",
     {HAS("{" UNET_ATTENTION ".{time_stack,temporal_transformer_blocks},"
          "{down,up}_blocks.#.{motion_modules,temp_attentions,temporal_attentions,temp_convs},"
          "input_blocks.#.#.temopral_conv}.*")}}, /* sic */
    {TD_LOOKALIKE, "Kolors or Kandinsky", {HAS("encoder_hid_proj"), HAS(UNET_LABELS)}},
    {TD_LOOKALIKE, "AudioLDM", {SHAPED(UNET_CONTEXT, .out = {256, 384})}},
    {TD_LOOKALIKE, "BrushNet", {HAS("brushnet_down_blocks.*")}},
    {TD_DENOISER, "sd1", {SHAPED(UNET_CONTEXT, .out = UNET_WIDTHS, .in = {768})}},
    {TD_DENOISER, "sd2", {SHAPED(UNET_CONTEXT, .out = UNET_WIDTHS, .in = {1024})}},
    {TD_DENOISER, "sdxl", {SHAPED(UNET_CONTEXT, .out = UNET_WIDTHS, .in = {2048})}},
    {TD_DENOISER, "sdxl-refiner", {SHAPED(UNET_CONTEXT, .out = {768, 1536}, .in = {1280})}},
    {TD_DENOISER, "sdxl", {SHAPED(UNET_LABELS, .out = {1280}, .in = {2816})}},
    {TD_DENOISER, "sdxl-refiner", {SHAPED(UNET_LABELS, .out = {1536}, .in = {2560})}},
    {TD_DENOISER, "sdxl", {HAS(UNET_BLOCK ".*", .from_block = 4)}},
    {TD_DELTA_ONLY, "sdxl", {HAS(UNET_BLOCK ".*", .from_block = 1),
                             SHAPED(UNET_BLOCK ".attn1.to_{q,k,v}", .in = {640, 1280})}},
    {TD_DENOISER, "sd1", {HAS(UNET_CONTEXT, .in = {768}), HAS("cond_stage_model.transformer.*")}},
    {TD_DENOISER, "sd2", {HAS(UNET_CONTEXT, .out = UNET_WIDTHS, .in = {1024}),
                          HAS("cond_stage_model.model.*")}},
    {TD_DENOISER, "sdxl", {HAS(UNET_CONTEXT, .in = {2048}), HAS(UNET_LABELS),
                           HAS("conditioner.embedders.#.transformer.*")}},
    {TD_DENOISER, "sdxl-refiner", {HAS(UNET_CONTEXT, .in = {1280}), HAS(UNET_LABELS),
                                   HAS("conditioner.embedders.#.model.*")}},

    /* Double and single blocks. Each relative of Flux goes first, by what only it has. */
    {TD_LOOKALIKE, "AuraFlow", {HAS("joint_transformer_blocks.*")}},
    {TD_LOOKALIKE, "FLUX.3", {HAS("{content,txt}_mode_blocks.*")}},
    {TD_LOOKALIKE, "HunyuanImage or HunyuanVideo 1.5", {HAS("{byt5_in,context_embedder_#.linear}.*")}},
    {TD_LOOKALIKE, "LongCat-Image, Ovis-Image or Step1X-Edit",
     {SHAPED("{txt_in,context_embedder}", .in = {2048, 3584}), HAS(SINGLE_BLOCKS)}},
    {TD_LOOKALIKE, "Step1X-Edit", {HAS("connector.*"), HAS(SINGLE_BLOCKS)}},
    {TD_LOOKALIKE, "Ovis-Image", {HAS("double_blocks.#.img_mlp.gate_proj")}},
    {TD_LOOKALIKE, "Bria FIBO", {HAS("caption_projection.#.*"), HAS(SINGLE_BLOCKS)}},
    {TD_DENOISER, "chroma", {HAS("distilled_guidance_layer.*")}},

    {TD_DENOISER, "hunyuan-video", {HAS("{txt_in.individual_,context_embedder.}token_refiner.*"),
                                    HAS("{" DOUBLE_ATTENTION "," JOINT_ATTENTION "}", .in = {3072})}},
    {TD_DENOISER, "hunyuan-video", {HAS("{double_blocks.#.{img,txt}_{mlp.fc1,mod.linear},"
                                        "single_blocks.#.modulation.linear}", .in = {3072})}},
    {TD_DELTA_ONLY, "hunyuan-video",
     {SHAPED(DOUBLE_ATTENTION, .in = {3072}, .spelling = ".img_attn_")}},
    {TD_DELTA_ONLY, "hunyuan-video", {HAS("double_blocks.#.*", .from_block = 19),
                                      SHAPED(DOUBLE_ATTENTION, .in = {3072})}},
    {TD_DELTA_ONLY, "hunyuan-video", {HAS(SINGLE_BLOCKS, .from_block = 38),
      SHAPED("single{_blocks.#.linear1,_transformer_blocks.#.attn.to_{q,k,v}}", .in = {3072})}},

    {TD_DENOISER, "flux2", {HAS("{double_stream_modulation_{img,txt},single_stream_modulation}.*")}},
    {TD_DENOISER, "flux2", {HAS("single_transformer_blocks.#.attn.to_qkv_mlp_proj")}},
    {TD_DELTA_ONLY, "flux2", {HAS("transformer_blocks.#.ff{,_context}.linear_{in,out}",
                                  .in = {3072, 4096, 6144})}},
    {TD_DENOISER, "flux2", {SHAPED("single_blocks.#.linear1", .out = {27648, 36864, 55296},
                                   .in = {3072, 4096, 6144})}},
    {TD_DELTA_ONLY, "flux2", {SHAPED("single{_blocks.#.linear2,_transformer_blocks.#.attn.to_out}",
                                     .out = {3072, 4096, 6144}, .in = {12288, 16384, 24576})}},
    {TD_DENOISER, "flux2", {SHAPED(DOUBLE_MLP, .out = {18432, 24576, 36864}, .in = {3072, 4096, 6144})}},
    {TD_DELTA_ONLY, "flux2", {SHAPED(DOUBLE_MLP, .out = {3072}, .in = {9216})}},
    {TD_DELTA_ONLY, "flux2", {SHAPED("{" DOUBLE_ATTENTION ",transformer_blocks.#.attn.add_{q,k,v}_proj}",
                                     .in = {4096, 6144}),
                              NO("{double,transformer}_blocks.#.*", .from_block = 8)}},

    {TD_DENOISER, "flux", {HAS("{double_blocks.#.{img,txt}_mod,single_blocks.#.modulation}.lin",
                               .in = {3072}), NO("latent_in"), ALSO("vector_in.*")}},
    {TD_DENOISER, "flux", {HAS("single_transformer_blocks.#.{proj_mlp,norm.linear,mlp_fc1}", .in = {3072}),
                           ALSO("time_text_embed.text_embedder.*")}},
    {TD_DENOISER, "flux", {SHAPED("transformer_blocks.#.{norm1_context.linear,ff_context.net.#.proj}",
                                  .out = {12288, 18432}, .in = {3072}),
                           NO("transformer_blocks.#.*", .from_block = 19)}},
    {TD_DELTA_ONLY, "flux", {HAS("single_transformer_blocks.#.attn.to_{q,k,v}", .in = {3072}),
                             NO(SINGLE_BLOCKS, .from_block = 38)}},
    {TD_DELTA_ONLY, "flux", {HAS("{double,single}_blocks.#.processor.{qkv,proj}.*", .in = {3072})}},
    {TD_DELTA_ONLY, "flux", {SHAPED("single_blocks.#.linear1", .out = {21504}, .in = {3072})}},
    {TD_DELTA_ONLY, "flux", {SHAPED("single{_blocks.#.linear2,_transformer_blocks.#.proj_out}",
                                    .out = {3072}, .in = {15360})}},
    {TD_DELTA_ONLY, "flux", {SHAPED(DOUBLE_MLP, .in = {3072, 12288}), HAS(DOUBLE_ATTENTION, .in = {3072})}},
    {TD_DELTA_ONLY, "flux", {SHAPED(DOUBLE_MLP, .out = {12288}, .in = {3072})}},
    /* FLUX.2 klein 4B has the same attention, but only five double blocks. */
    {TD_DELTA_ONLY, "flux", {SHAPED(DOUBLE_ATTENTION, .in = {3072}),
                             HAS("double_blocks.#.*", .from_block = 5)}},
    /* Without shapes, count the double blocks: FLUX.2 has at most eight, HunyuanVideo twenty. */
    {TD_DELTA_ONLY, "flux", {HAS(DOUBLE_ATTENTION, .in = {3072}), HAS("double_blocks.#.*", .from_block = 8),
                             NO("double_blocks.#.*", .from_block = 19)}},

    /* Joint attention with no single blocks. */
    {TD_DENOISER, "qwen-image", {HAS("transformer_blocks.#.{img,txt}_{mlp.net.#.proj,mod.#}", .in = {3072}),
                                 ALSO("txt_norm")}},
    {TD_DELTA_ONLY, "qwen-image", {HAS("transformer_blocks.#.{img,txt}_mlp.net.#", .out = {3072})}},
    {TD_DELTA_ONLY, "qwen-image", {HAS("transformer_blocks.#.{img,txt}_mlp.net.*"),
                                   HAS("transformer_blocks.#.attn.add_k_proj"), NO(SINGLE_BLOCKS)}},
    {TD_DELTA_ONLY, "qwen-image", {SHAPED(JOINT_ATTENTION, .out = {3072}, .in = {3072}),
                                   HAS("transformer_blocks.#.*", .from_block = 20), NO(SINGLE_BLOCKS)}},

    {TD_DENOISER, "sd3", {HAS("joint_blocks.#.{x,context}_block.*")}},
    {TD_DENOISER, "sd3", {HAS("transformer_blocks.#.attn.add_k_proj", .in = {1536, 2432}),
                          HAS("pos_embed.proj"), NO(SINGLE_BLOCKS)}},
    {TD_DENOISER, "sd3", {SHAPED("transformer_blocks.#.ff_context.net.#.proj",
                                 .out = {6144, 9728}, .in = {1536, 2432}),
                          NO(SINGLE_BLOCKS)}},
    {TD_DELTA_ONLY, "sd3", {SHAPED(JOINT_ATTENTION, .out = {1536, 2432}, .in = {1536, 2432}),
                            NO(SINGLE_BLOCKS)}},

    {TD_DENOISER, "krea2", {HAS("{txtfusion,text_fusion}.{layerwise,refiner}_blocks.*")}},
    {TD_DENOISER, "krea2", {HAS("{blocks.#.attn.gate,transformer_blocks.#.attn.to_gate}", .in = {6144}),
                            HAS("{blocks.#.attn.wk,transformer_blocks.#.attn.to_k}", .out = {1536})}},
    {TD_DELTA_ONLY, "krea2", {SHAPED("{blocks.#.attn.w,transformer_blocks.#.attn.to_}{k,v}",
                                     .out = {1536}, .in = {6144})}},
    {TD_DELTA_ONLY, "krea2", {SHAPED("{blocks.#.mlp,transformer_blocks.#.ff}.{gate,up}", .out = {16384}, .in = {6144})}},

    {TD_DENOISER, "minimax-h3", {HAS("token_refiner.refiner_blocks.#.attn.to_{q,k,v}", .in = {5376})}},
    {TD_DENOISER, "minimax-h3", {HAS("{,transformer_}blocks.#.adaln_proj.linear", .out = {96768})}},
    {TD_DENOISER, "minimax-h3", {SHAPED("{transformer_blocks.#.attn.to_{q,k,v},blocks.#.attn.qkv_proj}",
                                        .out = {7168, 21504}, .in = {5376})}},
    {TD_DELTA_ONLY, "minimax-h3", {SHAPED("transformer_blocks.#.ff.net.#.proj", .out = {28672}, .in = {5376})}},

    /* Self-attention, then attention to the text. */
    {TD_DENOISER, "dit-adaln", {HAS("blocks.#.adaln_modulation_{cross_attn,self_attn,mlp}.*"),
                                ALSO("llm_adapter.*")}},
    {TD_DELTA_ONLY, "dit-adaln", {HAS("blocks.#.{{self,cross}_attn.output_proj,mlp.layer1}")}},
    {TD_LOOKALIKE, NULL, {SHAPED("blocks.#.cross_attn.q_proj", .out = {512, 768, 1024})}},
    {TD_LOOKALIKE, NULL, {SHAPED("blocks.#.cross_attn.q_proj", .out = {1536, 3072, 4096})}},
    {TD_DELTA_ONLY, "dit-adaln", {HAS("blocks.#.cross_attn.{q,k,v}_proj"),
                                  NO("blocks.#.{cross_attn.{o,out}_proj,mlp.fc1,ffn.*}")}},
    {TD_DENOISER, "dit-adaln", {SHAPED("transformer_blocks.#.attn2.to_k", .out = {2048, 5120}, .in = {1024}),
                                HAS("transformer_blocks.#.norm1.linear_#")}},
    {TD_DELTA_ONLY, "dit-adaln", {SHAPED("transformer_blocks.#.attn2.to_{k,v}", .out = {2048, 5120}, .in = {1024})}},

    {TD_DENOISER, "wan", {HAS("{,vace_}blocks.#.cross_attn.{q,k,v,o}", .in = WAN_WIDTHS),
                          HAS("{,vace_}blocks.#.ffn.#"), ALSO("patch_embedding")}},
    {TD_DENOISER, "wan", {HAS("blocks.#.attn2.to_{q,k,v}", .in = WAN_WIDTHS),
                          HAS("blocks.#.ffn.net.*"), ALSO("condition_embedder.*")}},
    {TD_DELTA_ONLY, "wan", {HAS("{,vace_}blocks.#.{self,cross}_attn.{q,k,v,o}", .in = WAN_WIDTHS)}},
    {TD_DELTA_ONLY, "wan", {SHAPED("blocks.#.{attn1,attn2}.to_{q,k,v}", .out = WAN_WIDTHS, .in = WAN_WIDTHS)}},
    {TD_DELTA_ONLY, "wan", {SHAPED("blocks.#.ffn.{#,net.#.proj}", .out = {8960, 13824, 14336}, .in = WAN_WIDTHS)}},

    {TD_DENOISER, "ltx", {HAS("transformer_blocks.#.{audio_attn1,audio_to_video_attn}.*")}},
    {TD_DENOISER, "ltx", {HAS("patchify_proj"), HAS("transformer_blocks.#.attn2.*")}},
    {TD_DENOISER, "ltx", {HAS("transformer_blocks.#.attn2.to_k", .in = {2048, 4096}),
                          HAS("proj_in", .in = {128}), HAS("time_embed.emb.*")}},
    {TD_DELTA_ONLY, "ltx", {SHAPED("transformer_blocks.#.attn2.to_{k,v}", .out = {2048, 4096}, .in = {2048, 4096})}},

    /* Blocks that are named like a language model's. */
    {TD_DENOISER, "z-image", {HAS("cap_pad_token", .in = {3840})}},
    {TD_DENOISER, "z-image", {SHAPED("{{,control_}layers,noise_refiner}.#.attention.{qkv,out,to_{q,k,v}}",
                                     .in = {3840})}},
    {TD_DELTA_ONLY, "z-image", {HAS("layers.#.attention.to_{q,k,v}", .in = {3840})}},
    {TD_DELTA_ONLY, "z-image", {SHAPED("layers.#.feed_forward.w1", .out = {10240}, .in = {3840})}},

    {TD_DENOISER, "ernie-image", {HAS("layers.#.adaLN_sa_ln"), HAS("layers.#.mlp.linear_fc2")}},
    {TD_DELTA_ONLY, "ernie-image", {HAS("layers.#.self_attention.to_{q,k,v}", .in = {4096})}},
    {TD_DELTA_ONLY, "ernie-image", {HAS("layers.#.mlp.linear_fc2", .out = {4096}), HAS("layers.#.mlp.gate_proj")}},

    /* What follows would also be found in a bundle around a denoiser that we do not know. */
    {TD_LOOKALIKE, NULL,
     {HAS("{{x,t,cap}_embedder,noise_refiner,layers.#.{adaLN,adaln}_modulation}.*")}},
    /* With GGUF's names it looks like BLOOM, except that its first block has no norm. */
    {TD_LOOKALIKE, "ModernBERT", {HAS("token_embd_norm"), HAS("blk.#.attn_qkv", .in_first_block = true),
                                  NO("blk.#.attn_norm", .in_first_block = true), HAS("blk.#.ffn_norm")}},

    {TD_LANGUAGE, "llm", {HAS("{,text_model.}embed_tokens"),
                          HAS("{,text_model.}layers.#.{self_attn,linear_attn,mlp,mamba,feed_forward,input_layernorm}.*"),
                          ALSO("{,text_model.}norm")}},
    {TD_LANGUAGE, "llm", {HAS("{wte,word_embeddings,embd.wte}"),
                          HAS("{h,blocks}.#.{attn,att_proj,self_attention,mixer,norm_attn_norm}.*"),
                          ALSO("{ln_f,norm_f}")}},
    {TD_LANGUAGE, "llm", {HAS("{tok_embeddings,embed_in,embed}"), HAS("layers.#.{attention,attn}.*"),
                          HAS("{output,embed_out,head,norm,final_layer_norm}"),
                          NO("{{cls,class}_token,pos_embed{,ding}}")}}, /* a ViT's */
    {TD_LANGUAGE, "llm", {HAS("token_embd"), HAS("blk.#.*"),
                          NO("{token_types,blk.#.layer_output_norm,enc.output_norm}"), /* BERTs' */
                          HAS("{output,output_norm,blk.#.attn_{q,qkv,norm}}")}},
    {TD_LANGUAGE, "llm", {HAS("decoder.embed_tokens"), HAS("decoder.layers.#.self_attn.*"),
                          NO("{encoder,decoder.layers.#.encoder_attn}.*")}}, /* OPT */
    {TD_LANGUAGE, "llm", {HAS("embedding.word_embeddings"),
                          HAS("encoder.layers.#.self_attention.query_key_value"), HAS("output_layer")}}, /* GLM */
    {TD_LANGUAGE, "llm", {HAS("backbone.embedding{,s}"), HAS("backbone.layers.#.mixer.*")}}, /* Mamba */
    {TD_LANGUAGE, "llm", {HAS("{emb,rwkv.embeddings}"), HAS("{,rwkv.}blocks.#.{att,attention}.receptance")}},
    {TD_DELTA_ONLY, "llm", {HAS("{,text_model.}layers.#.{self_attn.{q,k,v,o,qkv,q_a,q_b}_proj,self_attn.W_pack,"
                                "mlp.{gate,up,down,gate_up}_proj,attention.{query_key_value,wqkv,wq,wv}}"),
                            NO("layers.#.{cross,encoder}_attn.*")}},
    {TD_DELTA_ONLY, "llm", {HAS("{h.#.{attn.{c_attn,c_proj,{,attention.}{q,v}_proj},mlp.c_fc,mixer.Wqkv},"
                                "{h,encoder.layers}.#.self_attention.query_key_value,blocks.#.attn.Wqkv,"
                                "blk.#.{attn_{q,k,v,qkv,output},ffn_{gate,up,down}},backbone.layers.#.mixer.*}")}},
    {TD_DELTA_ONLY, "llm", {HAS("decoder.layers.#.self_attn.{q,v}_proj"),
                            NO("{encoder,decoder.layers.#.encoder_attn}.*")}},

    {TD_COMPONENT, "vae", {HAS(VAE "encoder.{conv_in{,.conv,.conv3d},conv1}"),
                           HAS(VAE "decoder.{conv_in{,.conv,.conv3d},conv1}"),
                           MOSTLY(VAE "{encoder,decoder,{,post_}quant_conv,bn}.*"),
                           NO("{{encoder,decoder}.{embed_tokens,token_embedding},shared,quantizer.*}")}},

    {TD_COMPONENT, "text-encoder:clip", {HAS("{,text_model.}embeddings.token_embedding", .out = CLIP_TOKENS),
                                         HAS("{,text_model.}encoder.layers.#.self_attn.*"),
                                         NO("text_model.head")}}, /* SigLIP's */
    {TD_COMPONENT, "text-encoder:clip", {HAS("token_embedding", .out = CLIP_TOKENS), HAS("resblocks.#.*"),
                                         HAS("ln_final")}},
    {TD_COMPONENT, "text-encoder:t5", {HAS("encoder.block.#.layer.#.SelfAttention.*"),
                                       ALSO("{shared,encoder.embed_tokens}"), ALSO("decoder.block.*"),
                                       MOSTLY("{{encoder,decoder}.*,shared,lm_head}")}},
    {TD_COMPONENT, "text-encoder:t5", {HAS("enc.blk.#.attn_{q,rel_b}"), HAS("token_embd"), ALSO("dec.blk.*")}},
    {TD_COMPONENT, "text-encoder:t5", {HAS("blocks.#.pos_embedding.embedding"), HAS("token_embedding"),
                                       HAS("blocks.#.ffn.gate.#")}}, /* Wan's UMT5 */

    {TD_COMPONENT, "vision-encoder", {HAS("vision_model.{embeddings,encoder}.*"), NO("text_model.*"),
                                      MOSTLY("{vision_model,visual_projection}.*")}},
    {TD_COMPONENT, "vision-encoder", {HAS("v.blk.#.*"), MOSTLY("{v,mm}.*"), NO("t.blk.*")}},

    {TD_COMPONENT, "embedding", {HAS("{emb_params,string_to_param.*}")}},
    {TD_COMPONENT, "embedding", {MOSTLY("{clip_l,clip_g,t5xxl}")}},
    {TD_COMPONENT, "embedding", {MOSTLY("<*")}}, /* diffusers names the tensor after the token */
};
// clang-format on

const size_t td_rule_count = TD_COUNT(td_rules);
_Static_assert(TD_COUNT(td_rules) <= TD_MAX_RULES, "raise TD_MAX_RULES");
