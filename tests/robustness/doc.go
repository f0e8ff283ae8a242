// Package robustness runs etcd's own validator on histories recorded through
// the proxy while things around it fail.
//
// It is a module of its own to keep etcd's test framework out of the plugin's
// requirements. Run it with -count=1: the go command cannot see that the tests
// depend on the programs that they start.
package robustness
