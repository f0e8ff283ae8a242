package discovery

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// unknownTokensMemory is where every release must look for that token's members.
const unknownTokensMemory = "etcd/members/17ccb589adbbe77192c23994006404b9.json"

// A change that breaks one of these tests needs a new format number.

func TestStoredFormatOfAToken(t *testing.T) {
	t.Parallel()
	store := startStore(t)
	d, direct := startOn(t, store, ""), store.Client()
	var minted struct {
		Token   string
		Expires time.Time
	}
	require.NoError(t, json.Unmarshal([]byte(open(t, http.MethodGet, d.URL+"/new", "", "application/json").text(t, http.StatusOK)), &minted))
	register(t, d, minted.Token, 10)
	root := storedRoot(minted.Token)
	require.Equal(t, map[string]string{
		root + "/_config/size": "3",
		root + "/_config/meta": `{"format":2,"expires":"` + minted.Expires.Format("2006-01-02T15:04:05Z") + `"}`,
		root + "/members/a":    "m10=http://127.0.0.1:10",
		fmt.Sprintf("/_etcd/discovery/expiry/%012d/%s", minted.Expires.Unix(), digest(minted.Token)): "",
	}, dump(t, direct))

	put := func(name, value string) {
		_, err := direct.Put(rig.Bounded(t), storedRoot(unknownToken)+name, value)
		require.NoError(t, err)
	}
	link := d.URL + "/" + unknownToken
	put("/_config/size", "5")
	v2(t, http.StatusNotFound, http.MethodGet, link, "")
	put("/_config/meta", `{"format":2,"expires":"2999-01-01T00:00:00Z"}`)
	put("/members/1", registration(1))
	put("/_config/refused/0011223344556677", `{"at":"2020-03-04T05:06:07Z","value":"a stored value","cause":"a stored cause"}`)
	shown := page(t, link)
	for _, text := range []string{"1 of 5", "2999-01-01", "a stored value", "a stored cause", "4 Mar 05:06:07"} {
		require.Contains(t, shown, text)
	}

	put("/_config/meta", `{"format":3,"expires":"2999-01-01T00:00:00Z"}`)
	v2(t, http.StatusServiceUnavailable, http.MethodPut, link+"/2", form(registration(2)))
	require.Contains(t, d.Log(), "format 3, which is from a later release")
}

func TestStoredFormatOfRememberedMembers(t *testing.T) {
	t.Parallel()
	// Any etcd will do as the service, with a size key that was put by hand.
	service := startStore(t)
	_, err := service.Client().Put(rig.Bounded(t), sizeKey(unknownToken), "1")
	require.NoError(t, err)
	member := rig.StartJoiner(t, rig.Binary(t, "etcd"), "a", "--discovery-token="+unknownToken, "--discovery-endpoints=http://"+service.Addr)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Cluster: "discover " + unknownToken + " " + service.Addr})

	file := memory(t, proxy, member.Addr)
	require.Equal(t, proxy.DataDir+"/"+unknownTokensMemory, file)
	stored, err := os.ReadFile(file)
	require.NoError(t, err)
	require.JSONEq(t, fmt.Sprintf(`{"format":1,"client_urls":["http://%s"],"peer_urls":["http://%s"]}`, member.Addr, member.PeerAddr), string(stored))
}
