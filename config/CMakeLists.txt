add_library(td_config STATIC load.c settings.c)
target_link_libraries(td_config PRIVATE td_core td_warnings)
