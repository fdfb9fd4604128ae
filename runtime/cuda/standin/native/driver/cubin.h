// What the stand-in's NVRTC gives as a cubin: one line of text that names an architecture and a source file.
#pragma once

#define STANDIN_CUBIN_MAGIC "stand-in cubin for sm_"
