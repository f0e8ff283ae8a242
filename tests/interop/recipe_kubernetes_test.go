//go:build interop

package interop

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestRecipeForKubernetes(t *testing.T) {
	r, ca := openRecipe(t, "kubernetes.md"), rig.NewAuthority(t)
	server, client := ca.Issue("etcd"), ca.Issue("kube-apiserver-etcd-client")
	r.provide("/etc/kubernetes/pki/etcd/ca.crt", ca.File)
	r.provide("/etc/kubernetes/pki/etcd/ca.key", ca.KeyFile)
	r.provide("/etc/kubernetes/pki/apiserver-etcd-client.crt", client.Cert)
	r.provide("/etc/kubernetes/pki/apiserver-etcd-client.key", client.Key)
	etcd := r.startEtcd(rig.EtcdOptions{
		ClientTLS: ca.Trusting(client),
		Flags:     []string{"--client-cert-auth", "--trusted-ca-file=" + ca.File, "--cert-file=" + server.Cert, "--key-file=" + server.Key},
	})

	node := r.machine("10.0.0.1")
	issue := r.next("sh")
	node.run(issue)
	node.save("Caddyfile", r.next("caddyfile"))
	node.start(r.next("sh"))
	node.run(r.next("sh"))
	flags := strings.Fields(node.localized(r.next("text")))
	kube := startAPIServer(t, strings.TrimPrefix(flags[0], "--etcd-servers="), flags[1:]...)
	checkWritesAreWatched(t, kube, kube.namespace(t, "before")+"/configmaps")
	require.Contains(t, node.run(r.next("sh")), "cert:kube-apiserver-etcd-client")

	anonymous := rig.Conn(t, r.addr("10.0.0.1:12379"), grpc.WithTransportCredentials(credentials.NewTLS(ca.Trusting())))
	_, err := pb.NewKVClient(anonymous).Range(rig.Bounded(t), &pb.RangeRequest{Key: []byte("/registry/")})
	require.Error(t, err, "a client without a certificate got in")

	// Secrets are not cached, so this watch is one on the proxy, and kube-apiserver would not open it again.
	secrets := kube.namespace(t, "through") + "/secrets"
	next := kube.watch(t, secrets, kube.get(t, secrets).Metadata.ResourceVersion)
	node.run(issue + "cd -; caddy reload --force")
	awaitInUse := func() *rig.Etcd {
		var i int
		rig.Eventually(t, "a running member to hold the proxy's one watch", func() bool {
			i = slices.IndexFunc(etcd.Members, func(member *rig.Etcd) bool {
				return member.Running() && member.Metric("etcd_debugging_mvcc_watcher_total") == 1
			})
			return i >= 0
		})
		return etcd.Members[i]
	}
	awaitInUse().Kill()
	awaitInUse()
	etcd.Leader()
	node.awaitProxy()
	created := kube.create(t, secrets, "after")
	_, seen := next()
	require.Equal(t, created, seen)
}
