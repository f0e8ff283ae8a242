// Command client uses an etcd with the client of etcd 3.5.0, and prints what it saw. It takes
// a comma-separated list of endpoints, and a CA file, which may be empty.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func main() {
	config := clientv3.Config{Endpoints: strings.Split(os.Args[1], ",")}
	if caFile := os.Args[2]; caFile != "" {
		config.TLS = &tls.Config{RootCAs: x509.NewCertPool()}
		config.TLS.RootCAs.AppendCertsFromPEM(must(os.ReadFile(caFile)))
	}
	client := must(clientv3.New(config))
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()

	lease := must(client.Grant(ctx, 60))
	put := must(client.Put(ctx, "key", "value", clientv3.WithLease(lease.ID)))
	for _, event := range (<-client.Watch(clientv3.WithRequireLeader(ctx), "key", clientv3.WithRev(put.Header.Revision))).Events {
		fmt.Println("watched", string(event.Kv.Value))
	}
	fmt.Println("renewed for", must(client.KeepAliveOnce(ctx, lease.ID)).TTL)
	must(0, client.Sync(ctx))
	fmt.Println("synced to", client.Endpoints())
	fmt.Println("got", string(must(client.Get(ctx, "key")).Kvs[0].Value))
}
