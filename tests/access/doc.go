// Package access tests who may do what through the proxy, and by which route:
// auth, TLS, namespaces, the JSON gateway, mirror reads and chains of proxies.
// Wherever it can, a test takes real etcd's answer as the right one.
package access
