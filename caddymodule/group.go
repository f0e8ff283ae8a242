package caddymodule

import (
	"context"
	"errors"
	"fmt"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/group"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const maxGroupName = 256

// groups holds a *sharedGroup by its groupKey, so that a reload does not leave the group.
var groups = caddy.NewUsagePool()

type groupKey struct {
	cluster    *sharedCluster
	name, urls string
}

type sharedGroup struct {
	*group.Group
	key groupKey
	// running starts with the first config that has the group.
	running task
}

func shareGroup(cluster *sharedCluster, name string, own []upstream.Endpoint) (*sharedGroup, error) {
	if len(name) > maxGroupName {
		return nil, fmt.Errorf("advertise_group: the name is over %d bytes", maxGroupName)
	}
	key := groupKey{cluster, name, fmt.Sprint(own)}
	value, _, _ := groups.LoadOrNew(key, func() (caddy.Destructor, error) {
		// Caddy cleans modules up in any order, and leaving the group takes the cluster.
		shareCluster(cluster.name, cluster.log.Logger)
		return &sharedGroup{Group: group.New(cluster.Cluster, name, own, cluster.log.Named("group")), key: key}, nil
	})
	return value.(*sharedGroup), nil
}

func (g *sharedGroup) start() {
	g.running.start(g.key.cluster, func(ctx context.Context) { g.Run(ctx, caddy.Exiting) })
}

// release may be called on nil.
func (g *sharedGroup) release() (err error) {
	if g != nil {
		_, err = groups.Delete(g.key)
	}
	return err
}

func (g *sharedGroup) Destruct() error {
	stopErr := g.running.Destruct()
	_, err := clusters.Delete(g.key.cluster.name)
	return errors.Join(stopErr, err)
}
