package leases

import (
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A trio is a cluster of three, with a client of each member.
type trio struct {
	*rig.EtcdCluster
	clients map[*rig.Etcd]*clientv3.Client
}

func startTrio(t *testing.T, flags ...string) *trio {
	t.Helper()
	c := &trio{rig.Cluster(t, 3, rig.EtcdOptions{Flags: flags}), map[*rig.Etcd]*clientv3.Client{}}
	for _, m := range c.Members {
		c.clients[m] = m.Client()
	}
	return c
}

// moveLeader returns once another member leads, which restarts etcd's countdowns.
func (c *trio) moveLeader(t *testing.T) {
	t.Helper()
	c.MoveLeader(c.Follower(), func(m *rig.Etcd) *clientv3.Client { return c.clients[m] })
}

// moveLeaderUntil moves the leader at every interval until done holds.
func (c *trio) moveLeaderUntil(t *testing.T, interval time.Duration, what string, done func() bool) {
	t.Helper()
	next := time.Now().Add(interval)
	rig.Eventually(t, what, func() bool {
		if time.Now().After(next) {
			next = time.Now().Add(interval)
			c.moveLeader(t)
		}
		return done()
	})
}

func past(moment time.Time) func() bool {
	return func() bool { return time.Now().After(moment) }
}

const (
	// cheapLogins keeps bcrypt from using up a lease's time.
	cheapLogins = "--bcrypt-cost=4"
	password    = "secret"
	// asProxy logs a proxy in as the user that users has for it.
	asProxy = "username proxy\npassword " + password + "\n"
)

// users is alice and bob, who may each write under their name; and proxy, who may
// read everything and write under the given prefixes.
func users(proxyWrites ...string) []rig.User {
	proxy := []rig.Permission{rig.Read("")}
	for _, prefix := range proxyWrites {
		proxy = append(proxy, rig.ReadWrite(prefix))
	}
	return []rig.User{
		rig.NewUser("alice", password, rig.ReadWrite("alice/")),
		rig.NewUser("bob", password, rig.ReadWrite("bob/")),
		rig.NewUser("proxy", password, proxy...),
	}
}

// becomeRoot turns auth on, and logs c's clients in as root.
func (c *trio) becomeRoot(t *testing.T, proxyWrites ...string) {
	t.Helper()
	rig.EnableAuth(t, c.clients[c.Leader()], password, users(proxyWrites...)...)
	for _, m := range c.Members {
		rig.Eventually(t, "auth to be on", func() bool {
			_, err := c.clients[m].Get(rig.Bounded(t), "any")
			return err != nil
		})
		c.clients[m] = rig.ClientAs(t, m.Addr, "root", password)
	}
}
