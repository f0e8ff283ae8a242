// Package caddyetcd is a Caddy plugin that serves the etcd v3 API. It follows
// a cluster with one watch and answers any number of client watches from a
// local copy of etcd's store.
//
// Importing this package registers every module:
//
//	xcaddy build --with github.com/caddyetcd/caddy-etcd
package caddyetcd

import _ "github.com/caddyetcd/caddy-etcd/caddymodule" // Registers the modules.
