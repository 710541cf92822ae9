add_library(td_config STATIC help.c ini.c load.c settings.c small_file.c values.c)
target_link_libraries(td_config PRIVATE td_core td_warnings PkgConfig::inih)
