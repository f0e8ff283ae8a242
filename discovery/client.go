package discovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	requestTimeout = 5 * time.Second
	// watchTimeout bounds the wait on a service that has silently gone away.
	watchTimeout = time.Minute
)

var errUnknownToken = errors.New("the discovery service does not know the token; it may have expired")

// A Client speaks the v3 protocol, to this package's service or to any etcd.
type Client struct {
	Token     string
	Endpoints []upstream.Endpoint
	// TLS is trusted on top of the system's authorities.
	TLS upstream.TLS
}

// A Registration is a member's ID in hex, and its "name=peerURL".
type Registration struct {
	ID, Value string
	// Before is called when the token has been seen with a slot free. Its error stops the registration.
	Before func() error
}

// Await returns the cluster's members once all have registered. Unless self is
// nil it first registers that, if a slot is free.
func (c Client) Await(ctx context.Context, self *Registration) (members types.URLsMap, err error) {
	for _, endpoint := range c.Endpoints {
		if members, err = c.awaitAt(ctx, endpoint, self); err == nil || errors.Is(err, errUnknownToken) {
			break
		}
		err = fmt.Errorf("discovery service %s: %s", endpoint, status.Convert(err).Message())
	}
	return members, err
}

func (c Client) awaitAt(ctx context.Context, endpoint upstream.Endpoint, self *Registration) (types.URLsMap, error) {
	conn, err := upstream.DialService(endpoint, c.TLS)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	kv := pb.NewKVClient(conn)
	for {
		size, list, err := c.read(ctx, kv)
		if err != nil {
			return nil, err
		}
		if len(list.Kvs) >= size {
			return firstMembers(list.Kvs, size)
		}
		if self != nil {
			err = c.register(ctx, kv, self)
			self = nil
		} else {
			err = c.awaitChange(ctx, pb.NewWatchClient(conn), list.Header.GetRevision())
		}
		if err != nil {
			return nil, err
		}
	}
}

func (c Client) register(ctx context.Context, kv pb.KVClient, self *Registration) error {
	if err := self.Before(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, err := kv.Put(ctx, &pb.PutRequest{Key: []byte(memberKey(c.Token, self.ID)), Value: []byte(self.Value)})
	return err
}

func (c Client) read(ctx context.Context, kv pb.KVClient) (size int, list *pb.RangeResponse, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	resp, err := kv.Range(ctx, &pb.RangeRequest{Key: []byte(registryPrefix + c.Token + sizeKey)})
	if err != nil {
		return 0, nil, err
	}
	if len(resp.Kvs) == 0 {
		return 0, nil, errUnknownToken
	}
	if size, err = strconv.Atoi(string(resp.Kvs[0].Value)); err != nil || size < 1 {
		return 0, nil, errors.New("the token's size is not a positive number")
	}
	key, end := keyspace.Prefix(registryPrefix + c.Token + membersKey)
	list, err = kv.Range(ctx, &pb.RangeRequest{Key: key, RangeEnd: end})
	return size, list, err
}

// awaitChange returns when the members may have changed since rev. The caller
// reads them again, and so also sees a slot that was freed.
func (c Client) awaitChange(ctx context.Context, watches pb.WatchClient, rev int64) error {
	patient, cancel := context.WithTimeout(ctx, watchTimeout)
	defer cancel()
	stream, err := watches.Watch(patient)
	if err != nil {
		return err
	}
	key, end := keyspace.Prefix(registryPrefix + c.Token + membersKey)
	_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{
		CreateRequest: &pb.WatchCreateRequest{Key: key, RangeEnd: end, StartRevision: rev + 1},
	}})
	for {
		switch resp, err := stream.Recv(); {
		case patient.Err() != nil:
			return ctx.Err()
		case err != nil:
			return err
		case resp.CancelReason != "":
			return errors.New(resp.CancelReason)
		case !resp.Created:
			return nil
		}
	}
}

func firstMembers(kvs []*mvccpb.KeyValue, size int) (types.URLsMap, error) {
	slices.SortFunc(kvs, func(a, b *mvccpb.KeyValue) int { return cmp.Compare(a.CreateRevision, b.CreateRevision) })
	values := make([]string, size)
	for i := range values {
		values[i] = strings.TrimSpace(string(kvs[i].Value))
	}
	return types.NewURLsMap(strings.Join(values, ","))
}
