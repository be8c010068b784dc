const char* get_avx2_name() { return "avx2"; }
