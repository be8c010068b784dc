const char* get_avx512_name() { return "avx512"; }
